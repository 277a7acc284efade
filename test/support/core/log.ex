defmodule EXLA.Test.Log do
  @moduledoc false
  # Waits for what another process logs, where `capture_log/1` would need a pause of a guessed length.

  import EXLA.Test.Helpers

  @doc "Runs `trigger`, and then `nudge` again and again until a message has `text`."
  def await(text, trigger, nudge \\ fn -> :ok end) do
    id = String.to_atom(unique_name())
    :ok = :logger.add_handler(id, __MODULE__, %{config: {self(), text}})

    try do
      ExUnit.CaptureLog.capture_log(fn ->
        trigger.()
        eventually(fn -> nudge.() && receive(do: (^id -> true), after: (0 -> false)) end)
      end)
    after
      :logger.remove_handler(id)
    end
  end

  @doc "The callback of a `:logger` handler."
  def log(%{msg: {:string, message}}, %{id: id, config: {test, text}}),
    do: if(IO.chardata_to_string(message) =~ text, do: send(test, id))

  def log(_event, _config), do: nil
end
