"""`explain`, and the summary and the page that it makes."""
