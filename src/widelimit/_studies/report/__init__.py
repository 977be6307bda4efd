"""Every question about one network, as data, as text and as a page."""

from widelimit._studies.report.public import Report, report
