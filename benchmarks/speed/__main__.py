"""`make bench`."""

from benchmarks.speed.peers import main

if __name__ == "__main__":
    main()
