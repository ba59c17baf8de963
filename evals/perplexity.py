"""Perplexity and bits a byte of a model on text: python evals/perplexity.py MODEL --data PATH"""

from fla.evals.perplexity import main

if __name__ == "__main__":
    main()
