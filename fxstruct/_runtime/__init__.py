"""What a step really took, on each kind of device."""
