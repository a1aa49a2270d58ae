"""A seeded campaign of random requests under faults, on stand-ins or on a real GPU.

CKPTTUI_CAMPAIGN_CYCLES and CKPTTUI_CAMPAIGN_SEED choose its length and its seed. A seed fixes
the requests and faults but not the scheduling of threads, so a replay may need a few tries.
"""
