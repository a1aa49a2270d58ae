from ckpttui.cli import main

main()
