# For `serve deploy`. Secrets come from the nodes' environment: see docs/deployment.md.
proxy_location: Disabled  # the gateway listens by itself, on the head node
applications:
  - name: stateward
    import_path: stateward.cluster.deployments.application:from_config
    route_prefix: null
    args:  # the settings of `stateward up`
      host: 0.0.0.0
      port: 8000
      nodes: 3
      workers: 2
      host_memory: 4GiB
      disk_space: 40GiB
