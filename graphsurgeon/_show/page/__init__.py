"""A graph as one HTML file to explore, which needs no server and no network."""

from graphsurgeon._show.page.document import page_html, report_html

__all__ = ["page_html", "report_html"]
