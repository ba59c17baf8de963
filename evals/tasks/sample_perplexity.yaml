task: sample_perplexity
tag: sample
dataset_path: json
dataset_kwargs:
  data_files:
    test: evals/tasks/sample.jsonl
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{prompt}}{{choices[answer]}}"
metric_list:
  - {metric: bits_per_byte, aggregation: bits_per_byte, higher_is_better: false}
metadata: {version: 1}
