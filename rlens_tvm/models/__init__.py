"""Whole models: import, plan, build and export; the torch back end and operators."""
