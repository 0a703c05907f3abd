"""Tests on a real engine run when one is named, with an image that has bash, git and python3."""

import os

import pytest

IMAGE = os.environ.get("TEST_DOCKER_IMAGE")

needs_docker = pytest.mark.skipif(not IMAGE, reason="set TEST_DOCKER_IMAGE, as in python:3.12, to test on Docker")
