from rlens_tvm.cli.main import main

if __name__ == "__main__":
    main("study")
