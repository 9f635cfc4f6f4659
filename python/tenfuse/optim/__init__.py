"""Optimizers, with PyTorch's names, defaults and formulas."""

from tenfuse.optim import lr_scheduler as lr_scheduler
from tenfuse.optim._optimizers import *
