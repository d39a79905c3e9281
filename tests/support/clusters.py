"""Declared clusters."""

from halograph.storage.settings.declared import DeclaredProfile


def declared(workers, links=None):
    return DeclaredProfile(workers=workers, links=links).cluster()


def two_sites(rate="100Mbit", **worker):
    workers = {site: {"count": 2, "site": site, **worker} for site in ("east", "west")}
    return declared(workers, {"east/west": {"rate": rate}})
