"""The report as one self-contained page, or as a summary for notebooks."""

from widelimit._html.page import render_page, render_summary
