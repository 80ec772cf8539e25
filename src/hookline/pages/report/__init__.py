"""One HTML file that shows an SAE, and works offline."""

from hookline.pages.report.writing import Report, write_report

__all__ = ["Report", "write_report"]
