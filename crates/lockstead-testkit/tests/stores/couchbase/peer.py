"""Plays a Spring Data application with Couchbase's own Python SDK.

Usage: peer.py CONNECTION_STRING USER PASSWORD write|read
"""

import json
import sys

from couchbase.auth import PasswordAuthenticator
from couchbase.cluster import Cluster
from couchbase.durability import DurabilityLevel, ServerDurability
from couchbase.exceptions import CasMismatchException
from couchbase.n1ql import QueryScanConsistency
from couchbase.options import ClusterOptions, QueryOptions, ReplaceOptions

BEER = "com.example.Beer"


def write(collection):
    collection.insert("42", {"_class": BEER, "name": "Dusk", "brewed": 1580468400000})
    collection.insert("ghent", {"_class": "com.example.Brewery", "name": "Dusk"})
    collection.insert("untagged", {"name": "Dusk"})


def read(cluster, collection):
    """Prints each beer as found by query and read by key, then edits it."""
    statement = (
        "SELECT META(b).id FROM `shop`.`_default`.`_default` AS b"
        " WHERE b.`_class` = $type ORDER BY META(b).id"
    )
    options = QueryOptions(
        named_parameters={"type": BEER},
        scan_consistency=QueryScanConsistency.REQUEST_PLUS,
    )
    durable = ServerDurability(DurabilityLevel.MAJORITY)
    for row in cluster.query(statement, options):
        found = collection.get(row["id"])
        body = found.content_as[dict]
        print(json.dumps({"id": row["id"], "cas": found.cas, "body": body}))

        edit = ReplaceOptions(cas=found.cas, durability=durable)
        collection.replace(row["id"], {**body, "edited": True}, edit)
        try:
            collection.replace(row["id"], body, edit)
        except CasMismatchException:
            continue
        sys.exit("a stale CAS was accepted")


def main():
    address, user, password, action = sys.argv[1:]
    cluster = Cluster(address, ClusterOptions(PasswordAuthenticator(user, password)))
    collection = cluster.bucket("shop").default_collection()
    if action == "write":
        write(collection)
    else:
        read(cluster, collection)
    cluster.close()


if __name__ == "__main__":
    main()
