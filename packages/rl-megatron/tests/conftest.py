"""Megatron is imported once, here, and every test's ranks are forked from this process."""

import importlib

from rl_megatron.devices import prepare

prepare("cpu")
importlib.import_module("rl_megatron.trainer")
