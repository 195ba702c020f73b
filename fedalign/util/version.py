"""The version of fedalign."""

VERSION = "0.1.0"
