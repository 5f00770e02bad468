"""What the files of the database drivers and frameworks share."""
