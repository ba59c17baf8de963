"""lm-evaluation-harness on a model: python evals/harness.py --model_args pretrained=MODEL --tasks NAME"""

from fla.evals.harness import main

if __name__ == "__main__":
    main()
