"""A pass key in a long text, by length and depth: python evals/needle.py MODEL"""

from fla.evals.needle import main

if __name__ == "__main__":
    main()
