"""The report as one self-contained page, or as a summary for notebooks."""

from widelimit._studies.report.page.render import render_page, render_summary
