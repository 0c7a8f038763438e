"""Data checks: Great Expectations, the shortcut check and the contact sheet."""
