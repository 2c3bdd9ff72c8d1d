"""A Ray cluster on loopback alone. Run in a new network namespace; it takes a node's name on stdin, and kills it."""

import os
import sys

from loopback import bring_up

bring_up()

from ray.cluster_utils import Cluster  # noqa: E402

cluster, nodes = Cluster(), {}
small = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1", "include_dashboard": False}
for name in ("first", "second", "unlike"):
    variables = {"NODE": name} | ({"ATEN_CPU_CAPABILITY": "default"} if name == "unlike" else {})
    client = {} if nodes else {"ray_client_server_port": 10001}
    nodes[name] = cluster.add_node(env_vars=variables, **small, **client)
print("ready", os.getpid(), cluster.address, flush=True)
for line in sys.stdin:
    cluster.remove_node(nodes[line.strip()], allow_graceful=False)
cluster.shutdown()
