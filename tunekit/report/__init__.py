"""report.html: whether a run worked, in one file that opens offline."""

from tunekit.report.hook import Report

__all__ = ["Report"]
