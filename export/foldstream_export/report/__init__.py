"""The report: figures as JSON, and a self-contained page that shows them."""
