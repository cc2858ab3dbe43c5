"""`python -m kitaru_adk`."""

from kitaru_adk.cli import main

if __name__ == "__main__":
    main()
