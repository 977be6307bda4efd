"""Tables in and out: files as users bring them, and CSV that spreadsheets open safely."""

from widelimit._tables.prediction import PredictionTables, read_prediction_tables
from widelimit._tables.reader import Table, read_table
from widelimit._tables.writer import write_csv
