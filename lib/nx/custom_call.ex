defprotocol EXLA.CustomCall do
  @moduledoc """
  Runs an `Nx.block/4` as a native handler, instead of its default implementation.

      defimpl EXLA.CustomCall, for: MyApp.Scale do
        def call(%{factor: factor}, _out, [%{type: {:f, 32}}], %{platform: :host}) do
          {:ok, %EXLA.CustomCall.Spec{call_target_name: "my_scale", attributes: [factor: factor]}}
        end

        def call(_block, _out, _args, _client), do: :skip
      end

  The handler is an XLA FFI function, which `EXLA.CustomCall.Spec.register/4` makes known. Gradients
  still come from the default implementation.
  """

  @fallback_to_any true

  @doc """
  Chooses the handler for a block, or `:skip` to do without one.

  `out` is the result, a tensor or a tuple of them, and `args` are the block's arguments. Use only
  their types and shapes.
  """
  @spec call(t, Nx.Tensor.t() | tuple, list, EXLA.Client.t()) ::
          :skip | {:ok, EXLA.CustomCall.Spec.t()}
  def call(block, out, args, client)
end

defimpl EXLA.CustomCall, for: Any do
  def call(_block, _out, _args, _client), do: :skip
end
