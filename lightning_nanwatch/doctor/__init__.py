"""Tests of devices and of the links between them, and facts about the machine."""
