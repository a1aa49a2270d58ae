"""Sets sharing up where servers are deployed: under systemd, in containers and on Kubernetes."""
