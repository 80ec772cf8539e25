"""One HTML file that shows a coder, and works offline."""

from hookline.pages.report.writing import Report, write_report

__all__ = ["Report", "write_report"]
