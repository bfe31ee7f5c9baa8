"""Saves the project's Python files at launch, and gives every process of the run that text."""

VARIABLE = "_INSTEP_SOURCE"  # the time of the launch and the folder; empty where nothing is frozen
EDITABLES_VARIABLE = "_INSTEP_EDITABLES"  # a line NAME=PATH for each module of an editable install
FOLDER = "frozen-source"  # in the run directory
