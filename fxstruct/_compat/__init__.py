"""Every private name of torch and every patch of it, one module for each part of torch."""
