"""What several commands show: the parts of text output, an execution as text and as JSON, and a progress bar."""
