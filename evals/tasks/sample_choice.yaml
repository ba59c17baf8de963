task: sample_choice
tag: sample
dataset_path: json
dataset_kwargs:
  data_files:
    test: evals/tasks/sample.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: prompt
doc_to_choice: choices
doc_to_target: answer
target_delimiter: ""
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata: {version: 1}
