"""Multi-query associative recall, trained from scratch: python evals/recall.py"""

from fla.evals.recall import main

if __name__ == "__main__":
    main()
