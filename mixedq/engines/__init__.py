"""Adapters to the programs that run models. They hold no arithmetic."""
