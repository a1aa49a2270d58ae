apiVersion: v2
name: ckpttui
description: Lets pods share a GPU's memory. Idle ones leave the card, and come back on work.
version: 0.1.0
kubeVersion: ">=1.34.0-0"
