"""The kinds of file that hold a dataset. Each is opened as a `Table`."""
