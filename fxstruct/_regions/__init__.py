"""What a region is: its label, what it keeps, and which modules are chosen."""
