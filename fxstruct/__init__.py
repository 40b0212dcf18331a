from fxstruct._errors import *
from fxstruct._marking import checkpoint, mark, region, unmark
from fxstruct._region import keep
from fxstruct._structure import register
