"""Renders a table as CSV, LaTeX, Markdown or plain text."""
