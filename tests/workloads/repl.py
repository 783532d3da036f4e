"""Evaluates each line of its input with the names of `job`, and says the result."""

import os
import sys

import job

if "load" in sys.argv:
    job.load()
line = job.pause(os.getpid())
while line:
    line = job.pause(eval(line, vars(job)))
