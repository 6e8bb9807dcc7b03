"""Documents to Markdown, HTML, JSON or text: a model reads each page, and writers join the pages."""
