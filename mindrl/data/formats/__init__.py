"""The kinds of file that hold a data set. Each is opened as a `Table`."""
