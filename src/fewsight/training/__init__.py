"""Recipes, which connect a study's data to an architecture and a learner."""
