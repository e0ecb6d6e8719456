"""Modules that compute what another does, in less time or memory."""
