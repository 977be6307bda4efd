"""The report as one self-contained page."""

from widelimit._html.page import render_page
