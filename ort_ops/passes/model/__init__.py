"""Studies and edits the user's model. An edit here is in the export too."""
