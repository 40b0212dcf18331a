"""A module for each public verb."""
