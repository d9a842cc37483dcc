"""Turns a report into tables and files. A renderer reads a report and measures nothing."""
