"""Fine-tunes an instruction model on conversations, with transformers' Trainer.

python examples/fine_tune.py examples/conversations.jsonl --out tuned
torchrun --nproc-per-node 8 examples/fine_tune.py 'chats/*.parquet' --out tuned --seq-len 4096
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import batchring
import batchring.hf


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help="files, folders or globs of conversations")
    parser.add_argument("--out", required=True, help="a folder for checkpoints")
    parser.add_argument("--eval-data", nargs="+", help="evaluated after each epoch")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--micro-batch-size", type=int, default=1)
    parser.add_argument("--accumulation", type=int, default=1, help="batches a rank in each step")
    parser.add_argument("--loss-per", choices=["token", "document"], default="token")
    parser.add_argument("--loss-weight", help="an expression over a record, such as 'score / 5'")
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--save-every", type=int, default=500, help="steps between checkpoints")
    parser.add_argument("--resume", action="store_true", help="from the last checkpoint in --out")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    arguments = TrainingArguments(
        options.out,
        gradient_accumulation_steps=options.accumulation,
        num_train_epochs=options.epochs,
        learning_rate=options.learning_rate,
        eval_strategy="epoch" if options.eval_data else "no",
        save_steps=options.save_every,
        logging_steps=1,
        report_to="none",
        use_cpu=not torch.cuda.is_available(),
    )
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    def open_loader(data: list[str]) -> batchring.Loader:
        rows = options.micro_batch_size
        return batchring.Loader(
            data,
            tokenizer=tokenizer,
            seq_len=options.seq_len,
            loss_per=options.loss_per,
            loss_weight=options.loss_weight,
            micro_batch_size=rows,
            global_batch_size=rows * options.accumulation * arguments.world_size,
        )

    with open_loader(options.data) as loader:
        trainer = batchring.hf.Trainer(
            model=model,
            args=arguments,
            train_dataset=loader,
            eval_dataset=options.eval_data and open_loader(options.eval_data),
            processing_class=tokenizer,
        )
        # The Trainer has checked the model on a small batch. This shows it on one of yours.
        print(batchring.check_isolation(model, loader))
        trainer.train(resume_from_checkpoint=options.resume)


if __name__ == "__main__":
    main()
