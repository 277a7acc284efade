# A chat service on a 4-bit model. docs/chat.md explains it.
#
#     MIX_ENV=bench make run SCRIPT=examples/chat.exs ARGS="model.gguf tokenizer_folder"

Code.require_file("chat/chat.exs", __DIR__)
{:ok, _} = Application.ensure_all_started(:bumblebee)
Nx.global_default_backend(EXLA.Backend)
[gguf, tokenizer_folder] = System.argv()

serving = Chat.serving(gguf, tokenizer_folder)
children = [{Nx.Serving, serving: serving, name: Chat.Serving, partitions: true}]
{:ok, _} = Supervisor.start_link(children, strategy: :one_for_one)

Chat.Serving
|> Nx.Serving.batched_run(Chat.prompt("What is the capital of France?"))
|> Enum.each(&IO.write/1)

parent = self()
show = &send(parent, {:chunk, &1})

client =
  spawn(fn ->
    serving
    |> Nx.Serving.run(Chat.prompt("Tell me a very long story."))
    |> Enum.each(show)
  end)

receive do: ({:chunk, _} -> :ok)
{:links, [answering]} = Process.info(client, :links)
monitor = Process.monitor(answering)
Process.exit(client, :shutdown)

receive do
  {:DOWN, ^monitor, _, _, reason} -> IO.puts("\nThe second answer ended with #{inspect(reason)}.")
end
